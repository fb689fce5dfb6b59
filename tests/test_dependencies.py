"""The lowest version that we admit of each dependency is one that CI tests."""

import configparser
import re
from pathlib import Path

ROOT = Path(__file__).parents[1]


def test_the_oldest_environment_pins_every_lower_bound():
    project = (ROOT / "pyproject.toml").read_text(encoding="utf-8")
    (listed,) = re.findall(r"^dependencies = \[(.*?)^\]", project, re.MULTILINE | re.DOTALL)
    pins = [one.replace(">=", "==") for one in re.findall(r'"(.+)",', listed)]
    tox = configparser.ConfigParser(interpolation=None)
    tox.read(ROOT / "tox.ini", encoding="utf-8")
    assert tox["testenv:oldest"]["deps"].split() == pins
