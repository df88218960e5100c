"""deploy/monitoring/, in a real Prometheus that scrapes both routers of a real cluster."""

import asyncio
import json
import math
import re
import shutil
import subprocess
import urllib.error
import urllib.parse
import urllib.request
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest
import yaml
from prometheus_client.parser import text_string_to_metric_families

from loadgen.clients.local_cluster import free_ports
from tests.router.api.harness import serving
from tests.support.live import Client, concurrently, eventually

ROOT = Path(__file__).parents[2]
MONITORING = ROOT / "deploy" / "monitoring"
ALERT_CASES = ROOT / "tests" / "deploy" / "alert_cases.yml"
DASHBOARD = json.loads((MONITORING / "dashboard.json").read_text())
RULES = yaml.safe_load((MONITORING / "alerts.yml").read_text())["groups"][0]["rules"]

needs_prometheus = pytest.mark.skipif(
    not (shutil.which("prometheus") and shutil.which("promtool")), reason="Prometheus is not installed"
)


@contextmanager
def prometheus(folder, routers, key="no-key"):
    """Runs the shipped configuration with other targets and a quicker scrape. Yields a caller of its API."""
    config = yaml.safe_load((MONITORING / "prometheus.yml").read_text())
    config["global"] = {"scrape_interval": "1s", "evaluation_interval": "1s"}
    config["rule_files"] = [str(MONITORING / name) for name in config["rule_files"]]
    targets = [router.http_url.removeprefix("http://") for router in routers]
    config["scrape_configs"][0]["static_configs"] = [{"targets": targets}]
    (folder / config["scrape_configs"][0]["authorization"]["credentials_file"]).write_text(f"{key}\n")
    (folder / "prometheus.yml").write_text(yaml.safe_dump(config))
    address = f"127.0.0.1:{free_ports(1)[0]}"
    flags = ["--config.file=prometheus.yml", "--storage.tsdb.path=data", f"--web.listen-address={address}"]

    def ask(route, **parameters):
        url = f"http://{address}/api/v1/{route}?{urllib.parse.urlencode(parameters)}"
        with urllib.request.urlopen(url) as response:
            return json.load(response)["data"]

    def has_scraped():
        with suppress(urllib.error.URLError):
            return len(ask("query", query="baton_requests_total{outcome='finished'}")["result"]) == len(
                routers
            )

    with subprocess.Popen(["prometheus", *flags], cwd=folder) as process:
        try:
            eventually(has_scraped)
            yield ask
        finally:
            process.kill()


@needs_prometheus
def test_every_query_of_the_dashboard_and_the_alerts_finds_data(tiny_cluster, tmp_path):
    panels = [
        (panel["title"], target["expr"].replace("$job", "baton").replace("$__rate_interval", "5m"))
        for panel in DASHBOARD["panels"]
        for target in panel.get("targets", [])
    ]
    # A healthy cluster raises no alert, so it is the value before the comparison that must exist.
    alerts = [(rule["alert"], re.fullmatch(r"(.+) (?:>|==) [\d.]+", rule["expr"], re.S)[1]) for rule in RULES]
    before = tiny_cluster.metric("baton_requests_total", outcome="finished")

    with prometheus(tmp_path, tiny_cluster.routers) as ask:

        def values(query):
            numbers = [float(series["value"][1]) for series in ask("query", query=query)["result"]]
            return [number for number in numbers if math.isfinite(number)]

        for _ in range(3):  # Repeats hit the cache.
            concurrently(lambda router: router.over_grpc(list(range(50, 150)), 8), tiny_cluster.routers)
        tiny_cluster.assert_clean()
        eventually(lambda: values('baton_requests_total{outcome="finished"}') == [before + 6] * 2)

        assert [name for name, query in panels + alerts if not values(query)] == []
        quiet = {name for name, _ in panels} - {name for name, query in panels if any(values(query))}
        assert quiet <= {"Queue depth", "Queued prompt tokens", "Scaling decisions", "Work done again"}
        (workers, *_) = (query for name, query in panels if name == "Workers")
        assert sum(values(workers)) == 4  # A worker counts once, not once for each router.

        def loaded_rules():
            return [rule for group in ask("rules")["groups"] for rule in group["rules"]]

        eventually(lambda: [rule["health"] for rule in loaded_rules()] == ["ok"] * len(RULES))
        assert [rule["name"] for rule in loaded_rules() if rule["state"] == "firing"] == []
        assert ask("label/job/values", **{"match[]": "baton_routers"}) == ["baton"]


@needs_prometheus
@pytest.mark.long
async def test_prometheus_scrapes_a_cluster_that_needs_a_key(tmp_path):
    def scrape(port):
        with prometheus(tmp_path, [Client().connect(port, 0)], "s3cret") as ask:
            return [target["health"] for target in ask("targets")["activeTargets"]]

    async with serving(named_keys={"prometheus": "s3cret"}) as server:
        server.backend.metrics = lambda: asyncio.sleep(0, b'baton_requests_total{outcome="finished"} 0\n')
        assert await asyncio.to_thread(scrape, server.listeners.http_port) == ["up"]


@needs_prometheus
def test_promtool_accepts_the_configuration_the_rules_and_the_metrics(tiny_cluster):
    subprocess.run(["promtool", "check", "config", MONITORING / "prometheus.yml"], check=True)
    subprocess.run(["promtool", "test", "rules", ALERT_CASES], check=True)
    subprocess.run(
        ["promtool", "check", "metrics"], input=tiny_cluster.get("/metrics"), text=True, check=True
    )
    cases = [
        case for test in yaml.safe_load(ALERT_CASES.read_text())["tests"] for case in test["alert_rule_test"]
    ]
    assert {case["alertname"] for case in cases if "exp_alerts" in case} == {rule["alert"] for rule in RULES}


def test_the_manual_names_exactly_the_metrics_and_alerts_that_exist(tiny_cluster):
    manual = (ROOT / "docs" / "metrics.md").read_text()
    families = text_string_to_metric_families(tiny_cluster.get("/metrics"))
    exposed = {family.name + "_total" * (family.type == "counter") for family in families}
    assert set(re.findall(r"`(baton_\w+)", manual)) == exposed
    assert set(re.findall(r"`(Baton\w+)`", manual)) == {rule["alert"] for rule in RULES}
