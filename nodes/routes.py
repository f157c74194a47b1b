"""The HTTP routes, for the panel and for headless users."""

import asyncio
import json

from aiohttp import web

from ..parallel_core.runtime.host.status_keys import Snapshot
from .comparison.comparer import Comparer
from .comparison.obstacles import CannotCompare
from .remote_model.host import HostServices
from .remote_model.prompt_history import last_prompt


def register(routes: web.RouteTableDef, host: HostServices, comparer: Comparer) -> None:
    """Add the routes. Their work runs on threads, as the event loop must not wait for a worker."""

    @routes.get("/distri/status")
    async def status(_: web.Request) -> web.Response:
        joined = [{"device": device, "name": device.name} for device in host.joined_devices()]
        # A comparison gives its run a figure before it ends, so it is read before the runs are.
        comparison = await asyncio.to_thread(comparer.status)
        snapshot = await asyncio.to_thread(_snapshot, host)
        return web.json_response({**snapshot, "joined": joined, **comparison})

    @routes.post("/distri/stop")
    async def stop(request: web.Request) -> web.StreamResponse:
        await asyncio.to_thread(host.session.stop)
        return await status(request)

    @routes.post("/distri/compare")
    async def compare(request: web.Request) -> web.StreamResponse:
        await _refuse_input(request)
        try:
            await asyncio.to_thread(comparer.start)
        except CannotCompare as error:
            return web.json_response({"error": str(error)}, status=409)
        answer = await status(request)
        answer.set_status(202)
        return answer

    @routes.post("/distri/compare/cancel")
    async def cancel_comparison(request: web.Request) -> web.StreamResponse:
        await _refuse_input(request)
        await asyncio.to_thread(comparer.cancel)
        return await status(request)


async def _refuse_input(request: web.Request) -> None:
    """A client that sends options must not believe that they were followed."""
    if request.query_string or b"".join((await request.read()).split()) not in (b"", b"{}"):
        error = {"error": "This route takes no input. Send it with no query and no body."}
        raise web.HTTPBadRequest(text=json.dumps(error), content_type="application/json")


def _snapshot(host: HostServices) -> Snapshot:
    return host.session.snapshot(last_prompt(host.session.status.history))
