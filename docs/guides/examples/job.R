# Clusters random points.
cluster_points <- function(count) {
  points <- matrix(runif(count * 100), count)
  distances <- dist(points)
  hclust(distances)
}

for (round in 1:3) cluster_points(3000)
