import re
import tomllib

import pandas as pd
import pytest

from minigpt.errors import LANGUAGES, load_catalog
from tests.support.processes import ROOT


@pytest.mark.parametrize("language", LANGUAGES[1:])
def test_catalogs_have_same_keys_and_placeholders(language):
    def get_placeholders(name):
        source = (ROOT / f"assets/text/{name}.toml").read_text(encoding="utf-8")
        entries = pd.json_normalize(tomllib.loads(source)).iloc[0].items()
        return {key: set(re.findall(r"{(\w+)}", text)) for key, text in entries}

    assert get_placeholders(language) == get_placeholders("en")


def test_korean_catalog_is_translated():
    messages = {key: text for key, text in load_catalog("ko").items() if len(text) > 20}
    assert [key for key, text in messages.items() if not re.search("[가-힣]", text)] == []


def test_catalog_contains_every_key_used_in_source():
    patterns = ("minigpt/**/*.py", "assets/js/*.js", "assets/templates/**/*.html")
    paths = [path for pattern in patterns for path in ROOT.glob(pattern)]
    source = "".join(path.read_text(encoding="utf-8") for path in paths)
    sections = "|".join({key.split(".")[0] for key in load_catalog("en")})
    used_keys = set(re.findall(rf'"((?:{sections})\.[\w.]*\w)"', source))
    used_keys |= {f"error.{key}" for key in re.findall(r'InputError\(\s*"(\w+)"', source)}
    assert len(used_keys) > 100 and used_keys - load_catalog("en").keys() == set()
