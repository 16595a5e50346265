apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
# storage.yaml is applied by itself, so that deleting these leaves the keys.
resources: [deployment.yaml, network.yaml]
labels:
  - includeSelectors: true
    pairs:
      app.kubernetes.io/name: blindsum
      app.kubernetes.io/component: site
images:
  - name: blindsum
    # Where you pushed the image.
    newName: registry.invalid/blindsum
    newTag: 0.1.0
