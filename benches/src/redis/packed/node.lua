-- KEYS: the node. With ARGV of millicores and MiB, it makes the node. Returns what is free.
if ARGV[1] then redis.call('SET', KEYS[1], struct.pack('i4i4', ARGV[1], ARGV[2])) end
local cpu, memory = struct.unpack('i4i4', redis.call('GET', KEYS[1]))
return cpu .. ' ' .. memory
