/* The slot after `slot`, in a ring of `size`. */
unsigned next_slot(unsigned slot, unsigned size)
{
	return slot + 1 == size ? 0 : slot + 1; /* A comparison costs less than a division does here. */
}
