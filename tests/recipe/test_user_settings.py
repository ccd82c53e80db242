import pytest

from flawline.common.errors import InputError
from flawline.recipe.reading import read_recipe
from flawline.recipe.user_settings import keep_user_settings, read_replaced_recipe
from tests.support.recipes import write_threshold_recipe

USER_SETTINGS = {
    "device": {"exposure_us": 80},
    "rules": [{"severity": "critical"}],
    "zones": [{"name": "corner", "x": [0, 4]}],
    "grades": [{"name": "A"}],
    "alarms": {"max_defects": 3},
    "lanes": {"columns": [[0, 100]]},
}


def test_keep_user_settings_combines_both_recipes(tmp_path):
    write_threshold_recipe(tmp_path / "old", "old", bits=10, **USER_SETTINGS | {"grades": []})
    write_threshold_recipe(tmp_path / "new", "new", bits=12, edges={}, grades=USER_SETTINGS["grades"])
    expected_hash = write_threshold_recipe(tmp_path / "expected", "new", bits=12, **USER_SETTINGS)
    replaced = read_replaced_recipe(tmp_path / "old")
    assert keep_user_settings(read_recipe(tmp_path / "new"), replaced).hash == expected_hash


def test_read_replaced_recipe_rejects_invalid_recipe(tmp_path):
    assert read_replaced_recipe(tmp_path) is None
    (tmp_path / "recipe.toml").write_text("[[rules]\n")
    with pytest.raises(InputError, match=r"recipe\.toml"):
        read_replaced_recipe(tmp_path)
