# A site only dials out.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: blindsum-site
spec:
  podSelector:
    matchLabels:
      app.kubernetes.io/component: site
  policyTypes: [Ingress]
