apiVersion: 1
providers:
  - name: agentspec
    options:
      path: /etc/grafana/dashboards
