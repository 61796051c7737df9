// SPDX-License-Identifier: MIT OR Apache-2.0
// A kernel filesystem with one empty file. Changing byte 8, 9 or 10 of its image triggers a bug.
#include <linux/buffer_head.h>
#include <linux/fs.h>
#include <linux/fs_context.h>
#include <linux/kprobes.h>
#include <linux/module.h>

static bool warns_at_load, is_sticky;
module_param(warns_at_load, bool, 0);
module_param(is_sticky, bool, 0);

static ssize_t read_nothing(struct file *file, char __user *to, size_t len, loff_t *at) { return 0; }

static const struct file_operations operations = { .read = read_nothing };

static noinline void planted_warning(const char *sector) { WARN(sector[8] != 'w', "byte 8 is wrong\n"); }

static noinline void planted_panic(const char *sector)
{
	if (sector[9] != 'p')
		panic("byte 9 is wrong");
}

static noinline void planted_hang(const char *sector)
{
	while (sector[10] != 'h') {
		set_current_state(TASK_UNINTERRUPTIBLE);
		schedule();
	}
}

static int fill_super(struct super_block *super, struct fs_context *context)
{
	static const struct tree_descr files[] = { [2] = { "file", &operations, 0444 }, { "" } };
	struct buffer_head *first = sb_bread(super, 0);
	char sector[16];

	if (!first)
		return -EIO;
	// The buffer is leaked on purpose, so that flushing the device's cache does not drop it.
	memcpy(sector, first->b_data, sizeof(sector));
	if (memcmp(sector, "PLANTED!", 8))
		return -EINVAL;
	planted_warning(sector);
	planted_panic(sector);
	planted_hang(sector);
	return simple_fill_super(super, 0x504c414e, files);
}

static int get_tree(struct fs_context *context) { return get_tree_bdev(context, fill_super); }

static int init_context(struct fs_context *context)
{
	static const struct fs_context_operations mounting = { .get_tree = get_tree };

	context->ops = &mounting;
	return 0;
}

static void kill_super(struct super_block *super)
{
	struct dentry *file = super->s_root ? d_hash_and_lookup(super->s_root, &(struct qstr)QSTR_INIT("file", 4)) : NULL;

	// Drop two references: the lookup's, and the one that pinned the file in memory.
	dput(file);
	dput(file);
	kill_block_super(super);
}

static struct file_system_type type = {
	.owner = THIS_MODULE,
	.name = "plantedfs",
	.init_fs_context = init_context,
	.kill_sb = kill_super,
	.fs_flags = FS_REQUIRES_DEV,
};

static int planted_trap(struct kprobe *probe, struct pt_regs *registers) { panic("%s was called", probe->symbol_name); }

static struct kprobe trap = { .pre_handler = planted_trap };
static char *panics_in;
module_param(panics_in, charp, 0);

static int plantedfs_init(void)
{
	trap.symbol_name = panics_in;
	if (panics_in && register_kprobe(&trap))
		return -EINVAL;
	WARN_ON(warns_at_load);
	if (is_sticky)
		__module_get(THIS_MODULE);
	return register_filesystem(&type);
}

static void plantedfs_exit(void) { unregister_filesystem(&type); }

module_init(plantedfs_init);
module_exit(plantedfs_exit);
MODULE_LICENSE("Dual MIT/GPL");
