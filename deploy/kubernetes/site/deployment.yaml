apiVersion: apps/v1
kind: Deployment
metadata:
  name: blindsum-site
spec:
  # One daemon for one ledger.
  replicas: 1
  strategy:
    type: Recreate
  template:
    spec:
      # Gives the pod a first process that reaps what a killed worker leaves behind.
      shareProcessNamespace: true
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
        - name: join
          image: blindsum
          command: ["sh", "-ec"]
          args:
            - >-
              test -e /var/lib/blindsum/site/member.json ||
              blindsum client join /var/lib/blindsum/site /run/invite/invite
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
            - {name: invite, mountPath: /run/invite, readOnly: true}
      containers:
        - name: site
          image: blindsum
          command: ["blindsum", "client", "run", "/var/lib/blindsum/site", "--json"]
          env:
            # PyTorch would start a thread for each of the node's cores.
            - name: OMP_NUM_THREADS
              valueFrom:
                resourceFieldRef: {resource: requests.cpu}
          # No liveness probe: a restart does not bring the coordinator back.
          readinessProbe:
            exec:
              command: ["blindsum", "client", "check", "/var/lib/blindsum/site"]
            periodSeconds: 120
            timeoutSeconds: 60
          resources:
            requests: {cpu: "2", memory: 2Gi}
            limits: {memory: 12Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          volumeMounts:
            - {name: state, mountPath: /var/lib/blindsum}
            - {name: tmp, mountPath: /tmp}
            - {name: shm, mountPath: /dev/shm}
            - {name: data, mountPath: /data, readOnly: true}
      volumes:
        - name: state
          persistentVolumeClaim: {claimName: blindsum-site}
        - name: data
          persistentVolumeClaim: {claimName: blindsum-data, readOnly: true}
        - name: invite
          # Optional, so that it can be deleted once used.
          secret: {secretName: blindsum-invite, optional: true, defaultMode: 0440}
        - name: tmp
          emptyDir: {}
        - name: shm
          emptyDir: {medium: Memory, sizeLimit: 1Gi}
