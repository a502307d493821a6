import pytest
from harness.small_recipes import write_data


@pytest.fixture
def home(tmp_path):
    """A folder with an awkward name, and the recipes' data in it."""
    folder = tmp_path / 'my files, it\'s "here"'
    folder.mkdir()
    write_data(folder)
    return folder
