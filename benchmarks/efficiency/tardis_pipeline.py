"""COBalD's configuration, which `cobald` runs with its own Python. The settings are in ./tardis.json.

It is not YAML, because two pauses that have no setting must be scaled too, or they would slow TARDIS down.
"""

import json
import logging
from functools import partial
from pathlib import Path

import trio
from cobald.controller.linear import LinearController
from cobald.daemon import runtime
from cobald.decorator.standardiser import Standardiser
from tardis.resources import poolfactory

settings = json.loads(Path("tardis.json").read_text())


async def start_new_drones():
    """COBalD itself looks for them once a second."""
    while True:
        runtime._adopt_services()
        await trio.sleep(1 / settings["scale"])


runtime.adopt(start_new_drones, flavour=trio)
poolfactory.FactoryPool = partial(poolfactory.FactoryPool, interval=30 / settings["scale"])
logging.getLogger("site_glidein").setLevel(logging.WARNING)  # Else it logs every step of the controller.

drones = poolfactory.create_composite_pool(settings["tardis"])
pipeline = LinearController(Standardiser(drones, **settings["limits"]), **settings["controller"])
