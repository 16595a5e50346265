# The coordinator on your PostgreSQL server, with a second pod that waits to take over.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [../coordinator]
configMapGenerator:
  - name: blindsum-coordinator
    behavior: merge
    literals:
      - BLINDSUM_DATABASE=postgresql://blindsum@postgres/blindsum
patches:
  - path: deployment.yaml
