"""Networks: trained with torch, served with numpy."""
