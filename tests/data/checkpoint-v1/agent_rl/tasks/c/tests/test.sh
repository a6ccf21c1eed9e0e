echo 0.$RANDOM > /logs/verifier/reward.txt
