# The federation's authority and its models. Deleting this claim ends the federation.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: blindsum-coordinator
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests:
      storage: 20Gi
