# The site's keys and its ledger, the only record of the budget that has been spent.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: blindsum-site
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests:
      storage: 20Gi
