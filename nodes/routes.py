"""The HTTP routes, for the panel and for headless users."""

import asyncio

from aiohttp import web

from ..parallel_core.runtime.host.status_keys import Snapshot
from .remote_model.host import HostServices
from .remote_model.prompt_history import last_prompt


def register(routes: web.RouteTableDef, host: HostServices) -> None:
    """Add the routes. Their work runs on threads, as the event loop must not wait for a worker."""

    @routes.get("/distri/status")
    async def status(_: web.Request) -> web.Response:
        joined = [{"device": device, "name": device.name} for device in host.joined_devices()]
        return web.json_response(await asyncio.to_thread(_snapshot, host) | {"joined": joined})

    @routes.post("/distri/stop")
    async def stop(request: web.Request) -> web.StreamResponse:
        await asyncio.to_thread(host.session.stop)
        return await status(request)


def _snapshot(host: HostServices) -> Snapshot:
    return host.session.snapshot(last_prompt(host.session.status.history))
