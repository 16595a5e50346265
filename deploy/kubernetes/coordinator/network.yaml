# TLS must reach the coordinator untouched: a TCP load balancer, not an ingress that ends TLS.
apiVersion: v1
kind: Service
metadata:
  name: blindsum-coordinator
spec:
  type: LoadBalancer
  ports:
    - {name: tls, port: 8443, targetPort: tls}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: blindsum-coordinator
spec:
  podSelector:
    matchLabels:
      app.kubernetes.io/component: coordinator
  policyTypes: [Ingress]
  ingress:
    - ports:
        - port: tls
