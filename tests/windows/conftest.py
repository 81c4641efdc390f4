import pytest
from programs import NATIVE, Coord


@pytest.fixture
def native(tmp_path):
    """The programs for the system that the tests run on."""
    coord = Coord([NATIVE], tmp_path, {"XDG_DATA_HOME": str(tmp_path / "data")})
    yield coord
    coord.close()
