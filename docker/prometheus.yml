scrape_configs:
  - job_name: agentspec
    scrape_interval: 15s
    authorization:
      credentials_file: /run/secrets/agentspec_key
    static_configs:
      - targets: ["agentspec:8000"]
