apiVersion: apps/v1
kind: Deployment
metadata:
  name: blindsum-coordinator
spec:
  replicas: 1
  # A new coordinator cannot serve until the old one has let go.
  strategy:
    type: Recreate
  template:
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        # Otherwise every mount would make the keys readable by the group.
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile:
          type: RuntimeDefault
      initContainers:
        - name: init
          image: blindsum
          # The lock is for a standby that starts at the same moment.
          command: ["flock", "/var/lib/blindsum/init.lock", "sh", "-ec"]
          args:
            - >-
              test -e /var/lib/blindsum/coordinator/authority.pem ||
              blindsum server init /var/lib/blindsum/coordinator --host "$BLINDSUM_HOST"
              --port "$BLINDSUM_PORT" --bind "[::]:8443"
              ${BLINDSUM_DATABASE:+--database "$BLINDSUM_DATABASE"}
          envFrom:
            - configMapRef: {name: blindsum-coordinator}
          resources:
            requests: {cpu: 100m, memory: 256Mi}
            limits: {memory: 512Mi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          volumeMounts:
            - {name: state, mountPath: /var/lib/blindsum}
            - {name: tmp, mountPath: /tmp}
      containers:
        - name: coordinator
          image: blindsum
          # Change --memory-gb and the memory limit together.
          command: ["blindsum", "server", "run", "/var/lib/blindsum/coordinator", "--json", "--memory-gb", "8"]
          ports:
            - {name: tls, containerPort: 8443}
          # Every call needs a certificate, which the kubelet's own gRPC probe cannot present.
          startupProbe:
            exec:
              command: ["blindsum", "server", "probe", "/var/lib/blindsum/coordinator"]
            periodSeconds: 5
            timeoutSeconds: 15
            failureThreshold: 60
          readinessProbe:
            exec:
              command: ["blindsum", "server", "probe", "/var/lib/blindsum/coordinator"]
            periodSeconds: 15
            timeoutSeconds: 15
          livenessProbe:
            exec:
              command: ["blindsum", "server", "probe", "/var/lib/blindsum/coordinator"]
            periodSeconds: 60
            timeoutSeconds: 15
            failureThreshold: 5
          resources:
            requests: {cpu: 500m, memory: 512Mi}
            limits: {memory: 8Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          volumeMounts:
            - {name: state, mountPath: /var/lib/blindsum}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - name: state
          persistentVolumeClaim: {claimName: blindsum-coordinator}
        - name: tmp
          emptyDir: {}
