"""The task that serves one relay's MCP requests."""

import asyncio

from teamlog.tools.mcp.sdk import serve_requests


async def run_command(*_):
    return {"ok": True}


async def cancel_server_after(iteration_count):
    """Cancel it, as a relay's disconnect does. Return its exception, if it raised one."""
    requests = asyncio.Queue()
    for request_id in range(3):
        requests.put_nowait({"jsonrpc": "2.0", "id": request_id, "method": "ping"})
    task = asyncio.create_task(serve_requests(requests, run_command, lambda _: None))
    for _ in range(iteration_count):
        await asyncio.sleep(0)
    task.cancel()
    await asyncio.wait([task])
    return None if task.cancelled() else task.exception()


def test_a_disconnect_with_requests_in_flight_raises_no_exception():
    exceptions = [asyncio.run(cancel_server_after(count)) for count in range(40)]
    assert [exception for exception in exceptions if exception] == []
