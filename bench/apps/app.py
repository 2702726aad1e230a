import asyncio, os, time, urllib.parse


def begin(method, path, query):
    """Notes a POST, and returns the request's work in seconds."""
    if method == "POST":
        with open(os.environ["POSTS"], "a") as posts:
            posts.write(path + "\n")
    return int(urllib.parse.parse_qs(query).get("work", [5000])[0]) / 1e6


def wsgi(environ, respond):
    environ["wsgi.input"].read()
    time.sleep(begin(environ["REQUEST_METHOD"], environ["PATH_INFO"], environ["QUERY_STRING"]))
    respond("200 OK", [("Content-Length", "2")])
    return [b"ok"]


async def asgi(scope, receive, send):
    if scope["type"] == "http":
        await receive()
        await asyncio.sleep(begin(scope["method"], scope["path"], ""))
        await send({"type": "http.response.start", "status": 200, "headers": [(b"content-length", b"2")]})
        await send({"type": "http.response.body", "body": b"ok"})
