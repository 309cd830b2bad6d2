"""Packaging. The front end is committed as a bundle, so installing needs no Node."""

from pathlib import Path

from setuptools import find_packages, setup

setup(
    name="tb_debugger_plugin",
    version="0.1.0",
    description="A live tensor debugger in TensorBoard, for TensorFlow, Keras 3, PyTorch and JAX",
    long_description=Path(__file__).with_name("README.md").read_text(encoding="utf-8"),
    long_description_content_type="text/markdown",
    license="Apache-2.0",
    python_requires=">=3.10",
    packages=find_packages(include=["tb_debugger_plugin*"]),
    package_data={"tb_debugger_plugin": ["static/*", "py.typed"]},
    # pip upgrades a package past what an installed TensorFlow allows. So for each one that TensorFlow caps
    # (TensorBoard, ml_dtypes, NumPy and protobuf), we accept the lowest version that TensorFlow 2.19 does.
    install_requires=[
        "tensorboard>=2.19",
        "grpcio>=1.62",
        "ml_dtypes>=0.5",
        "msgspec>=0.19",
        "numpy>=1.26",
        "pillow>=10.1",
        "protobuf>=3.20.3",
        "psutil>=6.0",
        "rich>=13.0",
        "werkzeug>=3.0",
    ],
    extras_require={
        "jax": ["jax>=0.10"],
        "tensorflow": ["tensorflow>=2.19", "keras>=3.10"],
        "torch": ["torch>=2.7"],
        "video": ["av>=14"],
    },
    entry_points={
        "tensorboard_plugins": ["debugger = tb_debugger_plugin.plugin:DebuggerLoader"],
        "console_scripts": ["tb-debugger = tb_debugger_plugin.cli:main"],
    },
)
