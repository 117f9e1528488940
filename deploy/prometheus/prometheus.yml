# Scrapes a broker that `allot init` has secured. Beside this file:
#
#     (umask 077; allot token create prometheus --role viewer > allot.token) && chown prometheus allot.token
#     cp /etc/allot/broker/ca.crt allot-ca.crt
global:
  scrape_interval: 15s

rule_files:
  - alerts.yml

scrape_configs:
  # The alerts know the broker by this name.
  - job_name: allot
    scheme: https
    authorization:
      credentials_file: allot.token
    tls_config:
      ca_file: allot-ca.crt
    static_configs:
      # A name that is in the broker's certificate.
      - targets: ["head.example.org:7411"]
