"""Whether a run fits, worked out from the models' shapes before anything is loaded.
That is how they are split over the ranks, and what each rank keeps on its device in each phase."""
