apiVersion: apps/v1
kind: Deployment
metadata:
  name: blindsum-coordinator
spec:
  replicas: 2
  template:
    spec:
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              app.kubernetes.io/name: blindsum
              app.kubernetes.io/component: coordinator
      initContainers:
        - name: init
          env:
            - name: PGPASSWORD
              valueFrom:
                secretKeyRef: {name: blindsum-database, key: password}
      containers:
        - name: coordinator
          env:
            - name: PGPASSWORD
              valueFrom:
                secretKeyRef: {name: blindsum-database, key: password}
          # A standby fails the probe. That must keep traffic from it, but not restart it.
          startupProbe: null
          livenessProbe: null
