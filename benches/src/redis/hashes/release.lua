-- KEYS: the node, the allocation. Returns 1 if the allocation was live.
local held = redis.call('HMGET', KEYS[2], 'cpu', 'memory')
if not held[1] then return 0 end
redis.call('HINCRBY', KEYS[1], 'cpu', held[1])
redis.call('HINCRBY', KEYS[1], 'memory', held[2])
return redis.call('DEL', KEYS[2])
