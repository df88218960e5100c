from tests.router.api.harness import serving

PAGE = "https://app.test"
PREFLIGHT = {
    "Access-Control-Request-Method": "POST",
    "Access-Control-Request-Headers": "authorization, x-api-key",
}


async def answer(server, method, origin, headers):
    async with server.http.request(
        method, "/tokenize", json={"prompt": "a"}, headers={"Origin": origin, **headers}
    ) as response:
        return response.status, response.headers.get("Access-Control-Allow-Origin")


async def test_no_page_is_allowed_by_default(server):
    assert await answer(server, "OPTIONS", PAGE, PREFLIGHT) == (405, None)
    assert await answer(server, "POST", PAGE, {}) == (200, None)


async def test_an_allowed_page_needs_no_key_for_its_preflight_and_can_read_a_refusal():
    async with serving(api_key="s3cret", allowed_origins=[PAGE]) as server:
        assert await answer(server, "OPTIONS", PAGE, PREFLIGHT) == (200, PAGE)
        assert await answer(server, "POST", PAGE, {}) == (401, PAGE)
        assert await answer(server, "POST", PAGE, {"Authorization": "Bearer s3cret"}) == (200, PAGE)
        assert await answer(server, "OPTIONS", "https://other.test", PREFLIGHT) == (400, None)
