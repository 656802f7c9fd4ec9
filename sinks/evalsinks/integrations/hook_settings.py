"""The settings of a hook, which has no command line to take `--config` from."""

import os

from evalsinks.api.settings import Settings
from evalsinks.integrations.mapping.verdicts import PASS_IF_VARIABLE
from evalsinks.state import SettingsError

CONFIG_VARIABLE = "EVALSINKS_CONFIG"


def load() -> Settings:
    """Raises `SettingsError` for a bad file. Carrying on without it would send what its patterns were to mask."""
    settings = Settings.load(os.environ.get(CONFIG_VARIABLE, "").strip() or None)
    try:
        settings.redactor()
    except ValueError as error:  # It names the pattern, and does not quote it.
        raise SettingsError(str(error)) from None
    return settings


def pass_if(settings: Settings) -> list[str]:
    from_environment = os.environ.get(PASS_IF_VARIABLE, "").strip()
    return [from_environment] if from_environment else settings.pass_if
