# The settings of every Ray process and every driver on a node. setup.sh makes ~/.bashrc read this file.
export PATH="$HOME/coded-exec/venv/bin:$PATH"
export RAY_AUTH_MODE=token

# With statistics off, a head still posts one report unless its URL is no URL.
export RAY_USAGE_STATS_ENABLED=0 RAY_USAGE_STATS_REPORT_URL=off

# Notice a silent host in about 10 s, where Ray would take a minute.
export RAY_health_check_period_ms=1000 RAY_health_check_timeout_ms=2000 RAY_health_check_failure_threshold=3
# Then restart Ray on it as soon as it answers. A host that has lost the head stops by itself.
export AUTOSCALER_HEARTBEAT_TIMEOUT_S=15 RAY_gcs_rpc_server_reconnect_timeout_s=20

# The newer autoscaler can leave a listed host out without saying so.
export RAY_enable_autoscaler_v2=0

# At Ray's default of 15, any other process on the host would turn a worker into a straggler.
export RAY_worker_niceness=0
