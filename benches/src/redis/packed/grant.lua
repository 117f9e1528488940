-- KEYS: the node, the allocation. ARGV: millicores, MiB. Returns 1 if they are granted.
local cpu, memory = struct.unpack('i4i4', redis.call('GET', KEYS[1]))
cpu, memory = cpu - ARGV[1], memory - ARGV[2]
if cpu < 0 or memory < 0 then return 0 end
redis.call('MSET', KEYS[1], struct.pack('i4i4', cpu, memory), KEYS[2], struct.pack('i4i4', ARGV[1], ARGV[2]))
return 1
