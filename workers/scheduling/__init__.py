"""Who runs next, and in which pages. Nothing here touches a tensor or reads a clock."""
