"""The tasks that list, plan and act. The names here are all that `web` may use of them."""

from broker.engine.broker import Broker
from broker.engine.commands import errors
from broker.engine.commands.models import Body, Query, Reply
from broker.engine.commands.tokens import ANONYMOUS, Caller, Role, without_secrets

__all__ = ["ANONYMOUS", "Body", "Broker", "Caller", "Query", "Reply", "Role", "errors", "without_secrets"]
