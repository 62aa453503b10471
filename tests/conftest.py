import os

os.environ.setdefault("OMP_NUM_THREADS", "1")  # tests run side by side, and subprocesses must round as we do
os.environ["HF_HUB_OFFLINE"] = os.environ["HF_DATASETS_OFFLINE"] = "1"
os.environ["GLOO_SOCKET_IFNAME"] = "lo" if os.path.exists("/sys/class/net/lo") else "lo0"

import importlib.util  # noqa: E402
from pathlib import Path  # noqa: E402

import pytest  # noqa: E402
import torch  # noqa: E402

# Files that cannot be imported, or have nothing to test, without an optional package.
NEEDED = {
    "test_data.py": ["pyarrow", "hypothesis", "huggingface_hub"],
    "test_splits.py": ["pyarrow", "hypothesis"],
    "test_export.py": ["transformers", "lm_eval"],
    "test_chats.py": ["transformers"],
    "test_pretrained.py": ["transformers"],
    "test_lessons.py": ["nbformat", "nbclient", "ipykernel", "matplotlib"],
}


class Module(pytest.Module):
    def collect(self):
        if missing := [name for name in NEEDED.get(self.path.name, []) if importlib.util.find_spec(name) is None]:
            pytest.skip(f"{self.path.name} needs {', '.join(missing)}")
        return super().collect()


def pytest_pycollect_makemodule(module_path, parent):
    return Module.from_parent(parent, path=module_path)


def pytest_collection_modifyitems(items):
    for item in items:
        if "gpu" in item.keywords and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs CUDA"))


@pytest.fixture(scope="session")
def text(tmp_path_factory):
    """A folder of small documents of uneven length."""
    folder = tmp_path_factory.mktemp("text")
    for i in range(60):
        (folder / f"{i:02}.txt").write_text(
            f"def f{i}(x):\n" + f"    x += {i * i}\n" * (i % 5) + "    return x\n" * (i % 2)
        )
    return str(folder)


@pytest.fixture(scope="session")
def reference_data():
    """The folder named by NANOFUTURE_TEST_DATA, with tiktoken-cache/ and HumanEval.jsonl.gz in it."""
    if "NANOFUTURE_TEST_DATA" not in os.environ:
        pytest.skip("NANOFUTURE_TEST_DATA is not set")
    folder = Path(os.environ["NANOFUTURE_TEST_DATA"]).resolve()
    os.environ["TIKTOKEN_CACHE_DIR"] = str(folder / "tiktoken-cache")
    return folder
