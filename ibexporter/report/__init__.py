"""Views for people: of a snapshot, and of a job's history in Prometheus."""
