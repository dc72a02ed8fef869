"""Any function, in processes of its own, with a backup for a call that runs late."""
