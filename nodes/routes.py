"""The HTTP routes, for the panel and for headless users."""

import asyncio
from typing import Any

from aiohttp import web

from .remote_model.host import SESSION
from .remote_model.machines import joined_devices


def register(routes: Any) -> None:
    """They run on the server's event loop, which must never wait for a worker."""

    @routes.get("/distri/status")
    async def status(_: web.Request) -> web.Response:
        joined = [{"device": device, "name": device.name} for device in joined_devices()]
        return web.json_response(await asyncio.to_thread(SESSION.snapshot) | {"joined": joined})

    @routes.post("/distri/stop")
    async def stop(request: web.Request) -> web.Response:
        await asyncio.to_thread(SESSION.stop)
        return await status(request)
