"""Reads metrics back with prometheus-client's strict OpenMetrics parser."""

import urllib.request

from prometheus_client.openmetrics.parser import text_string_to_metric_families

OPENMETRICS = "application/openmetrics-text;version=1.0.0"
_direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))


class Metrics:
    def __init__(self, text):
        self.text = text
        self.samples = [s for family in text_string_to_metric_families(text) for s in family.samples]

    def find(self, name, /, **labels):
        return [s for s in self.samples if s.name == name and labels.items() <= s.labels.items()]

    def value(self, name, /, **labels):
        """The value of the one matching series, or None if there is none."""
        found = self.find(name, **labels)
        assert len(found) <= 1, found
        return found[0].value if found else None

    def total(self, name, /, **labels):
        return sum(s.value for s in self.find(name, **labels))

    def labels(self, name, label, /, **labels):
        return {s.labels[label] for s in self.find(name, **labels)}

    def verdict(self, job_id):
        return ",".join(self.labels("ib_job_transport", "verdict", job_id=str(job_id))) or None


def fetch(url, **headers):
    return _direct.open(urllib.request.Request(url, headers=headers), timeout=60)


def scrape(base_url):
    with fetch(f"{base_url}/metrics", Accept=OPENMETRICS) as response:
        return Metrics(response.read().decode())


def answers(url):
    try:
        with fetch(url):
            return True
    except OSError:
        return False
