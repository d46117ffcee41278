import pytest
from experts.language import byte_tokenizer, save_model_and_texts


@pytest.fixture(scope="session")
def tokenizer():
    return byte_tokenizer()


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("language")
    save_model_and_texts(folder / "model", folder / "texts")
    return folder
