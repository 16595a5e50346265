apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
# storage.yaml is applied by itself, so that deleting these leaves the keys.
resources: [deployment.yaml, network.yaml]
labels:
  - includeSelectors: true
    pairs:
      app.kubernetes.io/name: blindsum
      app.kubernetes.io/component: coordinator
images:
  - name: blindsum
    # Where you pushed the image.
    newName: registry.invalid/blindsum-coordinator
    newTag: 0.1.0
configMapGenerator:
  # Read once, when the volume is empty. After that the settings are in server.toml.
  - name: blindsum-coordinator
    literals:
      - BLINDSUM_HOST=fl.example.org
      - BLINDSUM_PORT=8443
