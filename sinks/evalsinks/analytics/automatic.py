"""The dashboard that a router makes of each completed run."""

from collections.abc import Sequence

from evalsinks.analytics.catalog import DashboardDefinition, find_dashboard
from evalsinks.analytics.dashboard import Dashboard
from evalsinks.analytics.dashboard_builder import make_dashboard
from evalsinks.analytics.dataset import Dataset
from evalsinks.api.dashboards import Maker
from evalsinks.redaction.redactor import Redactor
from evalsinks.report.model import Report
from evalsinks.runtime import logs


def maker(wanted: Sequence[str] | DashboardDefinition) -> Maker:
    """For `Router(dashboard=...)`. Raises `AnalyticsError` for an unknown name or a missing parameter."""
    definition = (wanted if isinstance(wanted, DashboardDefinition) else find_dashboard(*wanted)).given()

    def make(parts: Sequence[Report], redactor: Redactor) -> Dashboard:
        dashboard = make_dashboard(definition, Dataset.from_runs([(parts, "completed")], redactor), redactor=redactor)
        if dashboard.errors:
            logs.warn("a report failed, and the run's dashboard shows why", run=parts[0].id)
        return dashboard

    return make
