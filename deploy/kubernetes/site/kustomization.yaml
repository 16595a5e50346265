apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [deployment.yaml, network.yaml, storage.yaml]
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
