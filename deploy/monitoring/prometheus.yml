# prometheus --config.file deploy/monitoring/prometheus.yml
#
# Give each Baton cluster a job of its own, with a name that starts with "baton". Every router reports the whole
# cluster, so list one of them, all of them, or a load balancer in front of them.
global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files:
  - alerts.yml

scrape_configs:
  - job_name: baton
    static_configs:
      - targets: ["127.0.0.1:8000"]
    # If the cluster needs an API key, put one in this file, or name another file that has one. A key from
    # --api-keys is best, because it cannot change the cluster. A cluster that needs no key ignores this.
    authorization:
      credentials_file: api-key
    # With --tls-cert:
    # scheme: https
