-- KEYS: the node, the allocation. ARGV: millicores, MiB. Returns 1 if they are granted.
local free = redis.call('HMGET', KEYS[1], 'cpu', 'memory')
local cpu, memory = free[1] - ARGV[1], free[2] - ARGV[2]
if cpu < 0 or memory < 0 then return 0 end
redis.call('HSET', KEYS[1], 'cpu', cpu, 'memory', memory)
redis.call('HSET', KEYS[2], 'cpu', ARGV[1], 'memory', ARGV[2])
return 1
