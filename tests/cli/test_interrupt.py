from unittest.mock import patch

import pytest

from walkfold.cli import main


def test_interrupt_prints_resume_hint(capsys):
    with (
        patch("sys.argv", ["walkfold", "runs"]),
        patch("walkfold.list_runs", side_effect=KeyboardInterrupt),
        pytest.raises(SystemExit, match="130"),
    ):
        main()
    assert "Repeat the command" in capsys.readouterr().err
