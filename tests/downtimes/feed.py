"""A feed's server on loopback, and the XML that it serves."""

import threading
from contextlib import suppress
from datetime import UTC, datetime
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from xml.sax.saxutils import escape

HANGS = object()


class Server:
    """`answer` is a body, a status, HANGS, or a function from the path to one of these."""

    def __init__(self, tls=None):
        self.answer, self.asked = topology(), []
        self._closed = threading.Event()
        server = self

        class Handler(BaseHTTPRequestHandler):
            def do_GET(self):
                server.asked.append(self.path)
                answer = server.answer(self.path) if callable(server.answer) else server.answer
                if answer is HANGS:
                    server._closed.wait()
                    return
                status, body = (answer, b"") if isinstance(answer, int) else (200, answer)
                body = body.encode() if isinstance(body, str) else body
                with suppress(OSError):
                    self.send_response(status)
                    self.send_header("Content-Length", str(len(body)))
                    self.end_headers()
                    self.wfile.write(body)

            def log_message(self, *_):
                pass

        self._http = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        if tls:
            self._http.socket = tls.wrap_socket(self._http.socket, server_side=True)
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self._http.server_port}/feed"
        threading.Thread(target=self._http.serve_forever, args=[0.01], daemon=True).start()

    def close(self):
        self._closed.set()
        self._http.shutdown()
        self._http.server_close()


def _time(time):
    return time if isinstance(time, str) else f"{datetime.fromtimestamp(time, UTC):%b %d, %Y %H:%M %p} UTC"


def downtime(host, start, end, id=7, name="SOME_CE", services=("CE",), severity="Outage", text="Power work"):
    """One of Topology's. The id and description of a service must not be taken for the downtime's."""
    listed = "".join(
        f"<Service><ID>1</ID><Name>{each}</Name><Description>A service</Description></Service>"
        for each in services
    )
    return f"""
    <Downtime>
      <ID>{id}</ID><ResourceID>99</ResourceID>
      <ResourceGroup><GroupName>Some group</GroupName><GroupID>98</GroupID></ResourceGroup>
      <ResourceName>{name}</ResourceName><ResourceFQDN>{host}</ResourceFQDN>
      <StartTime>{_time(start)}</StartTime><EndTime>{_time(end)}</EndTime>
      <Class>SCHEDULED</Class><Severity>{severity}</Severity><UpdateTime>Not Available</UpdateTime>
      <Services>{listed}</Services><Description>{escape(text)}</Description>
    </Downtime>"""


def topology(*downtimes):
    return f"""<?xml version="1.0" encoding="utf-8"?>
<Downtimes xmlns:xsi="http://www.w3.org/2001/XMLSchema-instance">
  <PastDowntimes/><CurrentDowntimes>{"".join(downtimes)}</CurrentDowntimes><FutureDowntimes/>
</Downtimes>"""


def service(host, kind="ARC-CE", site="SOME-SITE"):
    return f"<HOSTNAME>{host}</HOSTNAME><SERVICE_TYPE>{kind}</SERVICE_TYPE><HOSTED_BY>{site}</HOSTED_BY>"


def gocdb(services, start, end, id=7, severity="OUTAGE", nested=False, next_page=None):
    """A page with one downtime."""
    head = f'<DOWNTIME ID="{id}" PRIMARY_KEY="{id}G0" CLASSIFICATION="SCHEDULED">'
    head += f"<SEVERITY>{severity}</SEVERITY><DESCRIPTION>Power work</DESCRIPTION>"
    head += f"<START_DATE>{start}</START_DATE><END_DATE>{end}</END_DATE>"
    if nested:
        services = [f"<SERVICES>{''.join(f'<SERVICE>{each}</SERVICE>' for each in services)}</SERVICES>"]
    meta = f'<meta><link rel="next" href="{escape(next_page)}"/></meta>' if next_page else ""
    return f"<results>{meta}{''.join(f'{head}{each}</DOWNTIME>' for each in services)}</results>"
