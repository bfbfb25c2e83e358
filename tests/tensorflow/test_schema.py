from scripts import make_tensorflow_schema


def test_the_committed_messages_and_signatures_are_the_installed_tensorflows():
    files = make_tensorflow_schema.files()
    stale = [path.name for path, content in files.items() if path.read_bytes() != content]
    assert not stale, "run: python -m scripts.make_tensorflow_schema"
