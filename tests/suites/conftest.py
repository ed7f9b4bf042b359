import pytest


@pytest.fixture
def write_file(tmp_path, monkeypatch):
    """Return a function that writes a file in the working directory and gives its relative path."""
    monkeypatch.chdir(tmp_path)

    def create_file(name, content, encoding="utf-8"):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode(encoding))
        return path.relative_to(tmp_path)

    return create_file
