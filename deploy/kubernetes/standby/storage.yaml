apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: blindsum-coordinator
spec:
  accessModes: [ReadWriteMany]
