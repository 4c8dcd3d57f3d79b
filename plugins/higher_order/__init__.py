"""One plugin for each higher-order op. They use nothing of ours but `plugin_api`."""
