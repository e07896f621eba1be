// The order in which blocks take their work. A piece of work is one tile of one head.

struct Schedule {
    // For persistent kernels: a counter that is zero before the launch.
    u32 *tickets;
    // Counted over the whole batch.
    u32 heads;
    u32 tiles;
    // Heads are taken this many at a time, few enough to share the L2 cache. Within such a section the work goes tile
    // by tile, so that with a causal mask the longest comes first and the shortest fills the gaps at the end.
    u32 section;

    INLINE bool is_work(u32 ticket) const { return ticket < heads * tiles; }

    INLINE u32 draw() const { return atomicAdd(tickets, 1); }

    INLINE void locate(u32 ticket, u32 &head, u32 &tile) const {
        const u32 first = ticket / (section * tiles) * section, width = min(section, heads - first);
        const u32 rest = ticket - first * tiles;
        tile = rest / width;
        head = first + rest - tile * width;
    }
};
