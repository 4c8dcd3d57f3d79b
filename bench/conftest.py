from importlib import metadata


def pytest_benchmark_update_machine_info(config, machine_info):
    machine_info["packages"] = {name: metadata.version(name) for name in ("torch", "transformers")}
