"""The validation of `sb3-nr refine --env`."""

import pytest
from typer.testing import CliRunner

from sb3_nr import InputError
from sb3_nr.cli.main import app


@pytest.mark.parametrize(
    ("env_id", "message"),
    [
        ("NRCell-v0", "NRCell-v0 was removed; use NRQoS-v0 instead"),
        ("NRDelay-v0", "must be NRSliceCandidates-v0 or NRQoS-v0, not 'NRDelay-v0'"),
    ],
)
def test_unsupported_env_error_names_the_alternatives(env_id, message, tmp_path):
    arguments = ["refine", "learned", str(tmp_path / "refined.zip"), "--env", env_id]
    with pytest.raises(InputError, match=message):
        CliRunner().invoke(app, arguments, catch_exceptions=False)
    assert not any(tmp_path.iterdir())
